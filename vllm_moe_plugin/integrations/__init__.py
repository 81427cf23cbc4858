"""The frameworks that the plugin plugs into."""
