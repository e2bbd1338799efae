//! What a user may say about an input.

use std::{num::NonZeroU64, ops::Range, str::FromStr};

use encoding_rs::Encoding;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Reading the input", about = None, long_about = None)]
pub struct Reading {
    /// The column to put through the model, by name or by number from 1; give two for pairs [default: the obvious one]
    #[arg(long = "column", value_name = "NAME", value_delimiter = ',')]
    pub columns: Vec<String>,
    /// Give a function the whole row, as an object
    #[arg(long, conflicts_with = "columns")]
    pub whole_row: bool,
    /// The column of IDs [default: the obvious one, or else the row's number from 0]
    #[arg(long, value_name = "NAME")]
    pub id_column: Option<String>,
    /// Columns to carry over to the output
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub keep: Vec<String>,
    /// [default: by the file's extension]
    #[arg(long)]
    pub format: Option<Format>,
    /// Such as windows-1252 or shift_jis [default: UTF-8, or what a byte-order mark says]
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    pub encoding: Option<&'static Encoding>,
    /// What separates a table's cells: one character, or tab [default: the one in its header]
    #[arg(long, value_name = "CHARACTER", value_parser = delimiter)]
    pub delimiter: Option<char>,
    /// The line that has a table's header [default: the one that names a known column]
    #[arg(long, value_name = "NUMBER")]
    pub header_line: Option<NonZeroU64>,
    /// The table has no header, and its columns go by number
    #[arg(long, conflicts_with = "header_line")]
    pub no_header: bool,
    /// Whether " encloses a table's cells; with false it is an ordinary character [default: true]
    #[arg(long, value_name = "BOOL", value_parser = clap::builder::BoolishValueParser::new())]
    pub quotes: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    Jsonl,
    Csv,
    Tsv,
    Parquet,
    Lines,
    Images,
}

/// The items that a model takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Takes {
    Text,
    Pair,
    TextOrPair,
    Image,
    Anything,
}

fn encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    // Python's spellings, such as latin-1 and euc_kr, are not all the web's.
    let spellings = [label.to_owned(), label.replace('_', "-"), label.replace(['-', '_'], "")];
    let found = spellings.iter().find_map(|label| Encoding::for_label_no_replacement(label.as_bytes()));
    found.ok_or("expected a name such as utf-8, utf-16le, windows-1252 or shift_jis")
}

fn delimiter(text: &str) -> Result<char, &'static str> {
    match text {
        "tab" | "\\t" => Ok('\t'),
        _ => text.parse().ok().filter(|one| !['"', '\n', '\r'].contains(one)).ok_or("expected one character, or tab"),
    }
}

/// One of some stretches of the input, which have the same number of rows to within one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shard {
    number: u32,
    count: u32,
}

impl Shard {
    pub const WHOLE: Self = Self { number: 1, count: 1 };

    pub fn of(self, rows: u64) -> Range<u64> {
        let end_of = |number: u32| (u128::from(rows) * u128::from(number) / u128::from(self.count)) as u64;
        end_of(self.number - 1)..end_of(self.number)
    }
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse =
            |(number, count): (&str, &str)| Some(Self { number: number.parse().ok()?, count: count.parse().ok()? });
        let shard = text.split_once('/').and_then(parse).filter(|shard| (1..=shard.count).contains(&shard.number));
        shard.ok_or("expected a shard and their count, from 1/8 to 8/8 for eight")
    }
}

impl std::fmt::Display for Shard {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}/{}", self.number, self.count)
    }
}
