"""The usual layers, composed from ops. Each works on plain arrays too."""
