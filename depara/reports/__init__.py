"""What every report shares, and how one is shown as text, Markdown or HTML."""
