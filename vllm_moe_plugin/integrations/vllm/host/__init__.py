"""CPU mode is a small vLLM platform that runs the standard wheel on a CPU, to try and test the plugin."""
