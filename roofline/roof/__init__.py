"""Devices, and how long a layer takes on one: by the data sheet (`cost`), and in practice (`forecast`)."""
