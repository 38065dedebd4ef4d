"""What every part of a serving process uses: settings, logs, metrics and the heap."""
