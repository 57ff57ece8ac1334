"""The parts of the psycopg client."""
