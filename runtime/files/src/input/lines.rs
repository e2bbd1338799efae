//! A text file's lines, with any of the three line ends.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::sources::Source;
use crate::row::MOST_ROW_BYTES;

/// How much of a file is looked at, to tell how it is laid out.
const SAMPLE_LINES: usize = 200;
const SAMPLE_BYTES: usize = 4 << 20;
pub const GARBLED: &str = "it has bytes that are not text in the encoding that --encoding names";

#[derive(Clone)]
pub struct Line {
    /// From 1.
    pub number: u64,
    pub text: String,
    pub is_garbled: bool,
}

impl Line {
    pub fn is_blank(&self) -> bool {
        self.text.trim().is_empty()
    }
}

pub struct Lines {
    reader: BufReader<Box<dyn Read>>,
    declared: Option<&'static Encoding>,
    number: u64,
    is_after_return: bool,
}

impl Lines {
    pub fn open(source: &Source, declared: Option<&'static Encoding>) -> Result<Self> {
        let mut decoder = DecodeReaderBytesBuilder::new();
        decoder.encoding(declared.filter(|&encoding| encoding != UTF_8)).utf8_passthru(true).strip_bom(true);
        let reader = BufReader::with_capacity(64 << 10, Box::new(decoder.build(source.bytes()?)) as _);
        Ok(Self { reader, declared, number: 0, is_after_return: false })
    }

    pub fn sample(self) -> Result<Vec<Line>> {
        let (mut sample, mut bytes) = (Vec::new(), 0);
        for line in self.skip_while(|line| line.as_ref().is_ok_and(Line::is_blank)).take(SAMPLE_LINES) {
            let line = line?;
            bytes += line.text.len();
            sample.push(line);
            if bytes > SAMPLE_BYTES {
                break;
            }
        }
        Ok(sample)
    }

    fn next_bytes(&mut self) -> Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        loop {
            let buffer = self.reader.fill_buf()?;
            let Some(&first) = buffer.first() else { return Ok(Some(line).filter(|line| !line.is_empty())) };
            if std::mem::take(&mut self.is_after_return) && first == b'\n' {
                self.reader.consume(1);
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let used = end.map_or(buffer.len(), |end| end + 1);
            line.extend_from_slice(&buffer[..end.unwrap_or(used)]);
            self.is_after_return = end.is_some_and(|end| buffer[end] == b'\r');
            self.reader.consume(used);
            let (number, limit) = (self.number + 1, MOST_ROW_BYTES >> 20);
            ensure!(line.len() <= MOST_ROW_BYTES, "line {number} is over {limit} MiB, which is the most for a row");
            if end.is_some() {
                return Ok(Some(line));
            }
        }
    }

    fn next_line(&mut self) -> Result<Option<Line>> {
        let Some(bytes) = self.next_bytes()? else { return Ok(None) };
        self.number += 1;
        let number = self.number;
        // UTF-16 in a Latin script would pass as UTF-8.
        if number == 1 && memchr::memchr_iter(0, &bytes).count() > bytes.len() / 4 && self.declared.is_none() {
            bail!("line 1 is full of zero bytes; if it is UTF-16 with no byte-order mark, give --encoding utf-16le");
        }
        let (mut text, is_garbled) = match (String::from_utf8(bytes), self.declared) {
            (Ok(text), declared) => {
                let is_garbled = declared.is_some_and(|encoding| encoding != UTF_8) && text.contains('\u{fffd}');
                (text, is_garbled)
            }
            (Err(error), Some(_)) => (String::from_utf8_lossy(error.as_bytes()).into_owned(), true),
            (Err(_), None) => bail!(
                "line {number} is not UTF-8, so the encoding cannot be known; name it, as in --encoding windows-1252. \
                 With --encoding utf-8, such a line is a row that fails"
            ),
        };
        // Files that were joined have a mark at each seam.
        if text.starts_with('\u{feff}') {
            text.remove(0);
        }
        Ok(Some(Line { number, text, is_garbled }))
    }
}

impl Iterator for Lines {
    type Item = Result<Line>;

    fn next(&mut self) -> Option<Result<Line>> {
        self.next_line().transpose()
    }
}
