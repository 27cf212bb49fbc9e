"""Running tasks and their sandboxes. This package joins the wall, the gate and the record, and owns their lifetimes."""
