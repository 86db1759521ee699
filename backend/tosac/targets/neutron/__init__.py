"""NXP's Neutron NPUs."""
