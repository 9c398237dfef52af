"""The algorithm of a round. It knows no SQL, threads or Flower."""
