"""The table of measured acceptance lengths, by model, draft and draft length."""
