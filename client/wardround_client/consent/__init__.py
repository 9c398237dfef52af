"""Every rule about what may leave a site."""
