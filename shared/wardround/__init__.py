"""One medical image classifier, taught by hospitals in turn. Research software; no medical device."""
