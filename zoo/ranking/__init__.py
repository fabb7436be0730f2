"""`zoo rank`: train a layer on a suite of skills, and compare it with the baseline layers."""
