"""Trackers: the places that logged lines, texts, images and histograms are sent to, besides metrics.jsonl."""
