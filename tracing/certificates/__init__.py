"""From a readout to certified names: score the rows, and bound an innocent's chance."""
