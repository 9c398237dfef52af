"""`wardround demo`: a coordinator and its hospitals on one machine."""
