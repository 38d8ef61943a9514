"""Put on a program's PYTHONPATH, so nothing else may go in here."""
