//! Where each sequence lies in a packed batch.

use std::ops::Range;

/// Sequence `i` is rows `starts[i]..starts[i + 1]`. None is empty.
#[derive(Debug, Clone)]
pub struct Sequences {
    starts: Vec<usize>,
}

impl Sequences {
    pub fn from_lengths(lengths: impl IntoIterator<Item = usize>) -> candle_core::Result<Self> {
        let mut starts = vec![0];
        for length in lengths {
            if length == 0 {
                candle_core::bail!("sequence {} is empty", starts.len() - 1);
            }
            starts.push(starts[starts.len() - 1] + length);
        }
        Ok(Self { starts })
    }

    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn tokens(&self) -> usize {
        self.starts[self.count()]
    }

    pub fn rows(&self, sequence: usize) -> Range<usize> {
        self.starts[sequence]..self.starts[sequence + 1]
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count()).map(|sequence| self.rows(sequence))
    }
}
