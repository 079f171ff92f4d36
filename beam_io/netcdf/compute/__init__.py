"""Users' steps on datasets: applying a function, selecting, and rechunking."""
