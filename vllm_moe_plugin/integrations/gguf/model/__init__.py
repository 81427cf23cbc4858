"""What a header means: the model's config, its tokenizer, its parsers and each tensor's original name."""
