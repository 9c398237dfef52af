"""What serving predictions needs: loaded models, room for uploads, and counts."""
