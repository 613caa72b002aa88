"""What a drawing shows of a graph's tree: its boxes, frames and edges, and their captions."""
