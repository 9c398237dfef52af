"""What `wardround predict` does: finds the cases, classifies several at once, and keeps every result."""
