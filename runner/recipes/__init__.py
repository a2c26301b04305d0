"""Models of the bundled configs. Only those configs refer to them."""
