"""What every backend must do. These tests name none, skip nothing and expect no failure."""
