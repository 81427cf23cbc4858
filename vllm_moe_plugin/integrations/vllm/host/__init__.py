"""A small vLLM platform that runs the standard wheel on a CPU, for trying and testing the plugin."""
