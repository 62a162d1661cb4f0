"""Row-sparse gradients: their class, and the transformation that finds them."""
