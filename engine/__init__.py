"""What both workers run: the engine's loop, its scheduler and cache, the models and the drafts."""
