"""Running users' hooks: their seeds, their errors, and the guards that keep them pure."""
