"""Clients that the deadline and a cancel reach. Import the module for the library that you use."""
