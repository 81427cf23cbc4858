"""What `bench`, `audit` and the GPU script set beside the plugin."""
