"""The hospital: its data, its worker and its Flower client."""
