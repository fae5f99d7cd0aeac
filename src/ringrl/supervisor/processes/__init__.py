"""Starting, measuring and replacing processes."""
