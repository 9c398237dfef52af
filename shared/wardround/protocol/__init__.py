"""Study settings, and the typed messages between the coordinator and a site."""
