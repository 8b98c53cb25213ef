"""What the features share. Each job here is done in one way, so that a fix reaches all of them."""
