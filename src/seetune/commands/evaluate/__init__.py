"""`seetune eval`: the tuned model beside its base, on held-out rows."""
