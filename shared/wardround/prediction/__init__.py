"""Predicting many cases: who answers, the batch, its CSV and its reports."""
