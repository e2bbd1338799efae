//! From a table's lines to its cells.
//!
//! The `csv` crate makes something of any input, so that a stray quote swallows rows or drops out of a text unnoticed.
//! This says when the quotes do not add up.

use anyhow::Result;

use super::lines::Line;
use crate::row::MOST_ROW_BYTES;

#[derive(Clone, Copy, PartialEq)]
pub struct Dialect {
    /// A table with one column has none.
    pub delimiter: Option<char>,
    pub has_quotes: bool,
}

/// The cells of a row. Those that are not quoted are trimmed.
#[derive(Clone, Default)]
pub struct Split {
    pub line: u64,
    pub last_line: u64,
    pub cells: Vec<String>,
    pub has_quoted_cell: bool,
    /// A quote was never closed, or text follows the one that closed it. The cells end there.
    pub has_stray_quote: bool,
    pub is_garbled: bool,
    /// If its lines all have the same number of delimiters, that number.
    pub delimiters_a_line: Option<usize>,
}

impl Split {
    pub fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    pub fn is_blank(&self) -> bool {
        self.filled() == 0 && !self.has_stray_quote
    }

    /// Without the empty cells at its end.
    pub fn width(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }
}

impl Dialect {
    pub fn split(self, mut lines: impl Iterator<Item = Result<Line>>) -> impl Iterator<Item = Result<Split>> {
        std::iter::from_fn(move || Some(lines.next()?.and_then(|first| self.split_from(first, &mut lines))))
    }

    fn split_from(self, mut line: Line, lines: &mut impl Iterator<Item = Result<Line>>) -> Result<Split> {
        let is_delimiter = |one: char| Some(one) == self.delimiter;
        let is_padding = |one: char| one.is_whitespace() && !is_delimiter(one);
        let delimiters = |line: &Line| self.delimiter.map(|delimiter| line.text.matches(delimiter).count());
        let mut row =
            Split { line: line.number, last_line: line.number, is_garbled: line.is_garbled, ..Split::default() };
        let (mut at, mut bytes) = (0, 0);
        loop {
            let mut rest = line.text[at..].trim_start_matches(is_padding);
            if self.has_quotes && rest.starts_with('"') {
                let mut cell = String::new();
                (rest, row.has_quoted_cell) = (&rest[1..], true);
                rest = loop {
                    if let Some(after) = unquote(rest, &mut cell) {
                        break after.trim_start_matches(is_padding);
                    }
                    cell.push('\n');
                    if row.last_line == row.line {
                        row.delimiters_a_line = delimiters(&line);
                    }
                    bytes += line.text.len() + 1;
                    let Some(next) = lines.next().transpose()?.filter(|_| bytes <= MOST_ROW_BYTES) else {
                        return Ok(Split { has_stray_quote: true, ..row });
                    };
                    line = next;
                    row.delimiters_a_line = row.delimiters_a_line.filter(|&count| Some(count) == delimiters(&line));
                    (row.last_line, row.is_garbled) = (line.number, row.is_garbled || line.is_garbled);
                    rest = &line.text;
                };
                if !rest.is_empty() && !rest.starts_with(is_delimiter) {
                    return Ok(Split { has_stray_quote: true, ..row });
                }
                row.cells.push(cell);
            } else {
                let end = self.delimiter.and_then(|delimiter| rest.find(delimiter)).unwrap_or(rest.len());
                row.cells.push(rest[..end].trim_end().to_owned());
                rest = &rest[end..];
            }
            let Some(next) = rest.strip_prefix(is_delimiter) else { return Ok(row) };
            at = line.text.len() - next.len();
        }
    }
}

/// Moves quoted text to `cell`. It gives what follows the closing quote, if that is in `text`.
fn unquote<'a>(mut text: &'a str, cell: &mut String) -> Option<&'a str> {
    while let Some((part, after)) = text.split_once('"') {
        cell.push_str(part);
        let Some(after_doubled) = after.strip_prefix('"') else { return Some(after) };
        cell.push('"');
        text = after_doubled;
    }
    cell.push_str(text);
    None
}
