"""What a deployment's processes agree on: settings, messages and the network."""
