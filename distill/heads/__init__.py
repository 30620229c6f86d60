"""The trainable form of each kind of draft head."""
