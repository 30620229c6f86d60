"""Between text and tokens: the tokenizer, chat templates, incremental detokenization and stop strings."""
