"""What a hospital or a researcher works out for themselves. It names patients, and none of it leaves the machine."""
