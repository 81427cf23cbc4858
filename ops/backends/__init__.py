"""The back ends. Each meets the contract in `base`; `prepared` lists them, and binds one to a table."""
