"""The gated delta net and Mamba-2, with their short convolution and their gated norm."""
