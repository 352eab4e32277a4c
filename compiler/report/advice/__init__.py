"""What to change, worked out from this model's own figures. A rule with little to offer says nothing."""
