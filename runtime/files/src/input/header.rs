//! Finding a table's header and its delimiter, from its first lines.
//!
//! A header is known by a column's name in it. Without one, the first line may as well be a row, and the user must say.

use std::cmp::Reverse;

use anyhow::{Context, Result, bail, ensure};

use super::{
    Reading,
    columns::{self, Wanted},
    lines::Line,
    split::{Dialect, Split},
};

const DELIMITERS: [char; 4] = [',', '\t', ';', '|'];
const MOST_ROWS_ABOVE: usize = 30;

pub struct Layout {
    pub dialect: Dialect,
    pub header: Option<Split>,
    /// The first line that may be a row.
    pub start: u64,
    pub columns: Vec<String>,
    /// Some programs end each row with a delimiter.
    pub most_cells: usize,
}

/// The first rows that are not blank, as one dialect reads them.
struct Sample {
    dialect: Dialect,
    start: u64,
    rows: Vec<Split>,
}

/// A row that may be the header.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    sample: &'a Sample,
    place: usize,
    /// One for a name of an input, and one for a name of IDs.
    signs: usize,
}

impl Candidate<'_> {
    fn row(&self) -> &Split {
        &self.sample.rows[self.place]
    }

    fn rank(&self) -> impl Ord + use<> {
        (self.signs, Reverse(self.row().line), self.row().cells.len())
    }

    /// Whether most of the rows below have cells for all its names.
    fn is_borne_out(&self) -> bool {
        let below = &self.sample.rows[self.place + 1..];
        2 * below.iter().filter(|row| row.cells.len() >= self.row().width()).count() >= below.len()
    }

    /// What stands above a header is narrower, or is set off by a blank row.
    fn follows_titles(&self, wanted: &Wanted) -> bool {
        let (row, (above, from_here)) = (self.row(), self.sample.rows.split_at(self.place));
        let are_apart = |upper: &Split, lower: &Split| upper.last_line + 1 < lower.line;
        let is_set_off = above.last().is_some_and(|last| are_apart(last, row))
            && from_here.get(1).is_some_and(|next| !are_apart(row, next));
        let is_telling = row.filled() > 1 || wanted.is_surely_input(&row.cells[0]);
        self.signs > 1 || above.iter().all(|title| title.filled() < row.filled()) || (is_set_off && is_telling)
    }
}

impl Sample {
    fn new(lines: &[Line], dialect: Dialect) -> Self {
        let rows = dialect.split(lines.iter().cloned().map(Ok)).flatten();
        let start = lines.first().map_or(u64::MAX, |line| line.number);
        Self { dialect, start, rows: rows.filter(|row| !row.is_blank() && !row.has_stray_quote).collect() }
    }

    fn of_each(lines: &[Line], reading: &Reading) -> Vec<Self> {
        // Excel takes the delimiter from a first line such as "sep=;".
        let declared = lines.first().and_then(|line| line.text.strip_prefix("sep=")?.parse::<char>().ok());
        let (lines, delimiter) = (&lines[usize::from(declared.is_some())..], reading.delimiter.or(declared));
        let delimiters = delimiter.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref);
        let dialect = |&delimiter| Dialect { delimiter: Some(delimiter), has_quotes: reading.quotes != Some(false) };
        delimiters.iter().map(|delimiter| Self::new(lines, dialect(delimiter))).collect()
    }

    fn candidates<'a>(&'a self, wanted: &'a Wanted) -> impl Iterator<Item = Candidate<'a>> {
        let rows = self.rows.iter().take(MOST_ROWS_ABOVE).enumerate();
        let named =
            rows.map(|(place, row)| Candidate { sample: self, place, signs: wanted.signs_of_header(&row.cells) });
        named.filter(|one| one.signs > 0 && (one.place == 0 || (one.follows_titles(wanted) && one.is_borne_out())))
    }

    /// The number of cells that at least `share` of the rows have, if that is more than one.
    fn even_width(&self, share: f64) -> Option<usize> {
        let rows_with = |width| self.rows.iter().filter(|row| row.cells.len() == width).count() as f64;
        let mut widths = self.rows.iter().map(|row| row.cells.len());
        widths.find(|&width| width > 1 && rows_with(width) >= share * self.rows.len() as f64)
    }

    fn layout(&self, header: Option<Split>, width: usize) -> Layout {
        let line = header.as_ref().map_or(0, |header| header.line);
        let below = self.rows.iter().filter(|row| row.line > line).map(|row| row.cells.len());
        let cells = header.as_ref().map_or(width, |header| header.cells.len());
        let names = header.as_ref().map(|header| header.cells[..width].iter().map(|name| name.trim().to_owned()));
        Layout {
            dialect: Dialect { delimiter: self.dialect.delimiter.filter(|_| cells > 1), ..self.dialect },
            columns: names.map_or_else(|| (1..=width).map(|number| number.to_string()).collect(), Iterator::collect),
            most_cells: below.filter(|&cells| cells >= width).min().unwrap_or(0).max(cells),
            start: header.as_ref().map_or(self.start, |header| header.last_line + 1),
            header,
        }
    }

    fn headed_by(&self, header: &Split) -> Layout {
        self.layout(Some(header.clone()), header.width())
    }
}

/// The one sample in which most rows have the same number of cells, and that number.
fn evenly_split(samples: &[Sample]) -> Result<(&Sample, usize)> {
    let mut even = samples.iter().filter_map(|sample| Some((sample, sample.even_width(0.75)?)));
    match (even.next(), even.next()) {
        (Some((one, _)), Some((other, _))) => {
            let [one, other] = [one, other].map(|sample| sample.dialect.delimiter.unwrap_or_default());
            bail!("its cells may be separated by {one:?} or by {other:?}; say which with --delimiter")
        }
        (only, _) => Ok(only.unwrap_or((&samples[0], 1))),
    }
}

/// `lines` are the file's first, and one of them is not blank.
pub fn layout(lines: &[Line], wanted: &Wanted) -> Result<Layout> {
    let reading = &wanted.reading;
    if let Some(number) = reading.header_line.map(u64::from) {
        let samples = Sample::of_each(&lines[lines.partition_point(|line| line.number < number)..], reading);
        let firsts = samples.iter().filter(|sample| sample.rows.first().is_some_and(|row| row.line == number));
        let firsts =
            firsts.map(|sample| Candidate { sample, place: 0, signs: wanted.signs_of_header(&sample.rows[0].cells) });
        let best = firsts.max_by_key(|one| (one.signs, one.is_borne_out() && one.row().cells.len() > 1, one.rank()));
        let best = best.with_context(|| format!("--header-line is {number}, and that line names no columns"))?;
        return Ok(best.sample.headed_by(best.row()));
    }
    let samples = Sample::of_each(lines, reading);
    if reading.no_header {
        let (sample, width) = evenly_split(&samples)?;
        return Ok(sample.layout(None, width));
    }
    let candidates: Vec<_> = samples.iter().flat_map(|sample| sample.candidates(wanted)).collect();
    let Some(best) = candidates.iter().max_by_key(|one| one.rank()) else { return unnamed(&samples, wanted) };
    let is_rival = |one: &&Candidate| one.row().line != best.row().line && one.row().cells != best.row().cells;
    if let Some(rival) = candidates.iter().find(is_rival).filter(|_| best.signs == 1) {
        let (one, other) = (best.row().line, rival.row().line);
        bail!("line {one} or line {other} may be its header; say which with --header-line");
    }
    Ok(best.sample.headed_by(best.row()))
}

/// For a table in which no row has a known name.
fn unnamed(samples: &[Sample], wanted: &Wanted) -> Result<Layout> {
    let (sample, width) = evenly_split(samples)?;
    let first = sample.rows.iter().find(|row| row.filled() > 1 || width == 1).or(sample.rows.first());
    let first = first
        .context("none of its first lines can be read as a row; if quotes are part of the text, give --quotes false")?;
    ensure!(
        wanted.reading.whole_row,
        "{}; line {} has {}. Name the input with --column; if that line is not the header, give --header-line or --no-header",
        wanted.what_is_missing(),
        first.line,
        columns::listed(&first.cells),
    );
    Ok(sample.headed_by(first))
}

/// Whether lines of text, from a file whose name does not say, are a table.
pub fn is_table(lines: &[Line], wanted: &Wanted) -> Result<bool> {
    let Reading { delimiter, header_line, no_header, quotes, .. } = &wanted.reading;
    if wanted.asks_for_a_table(&lines[0].text)
        || delimiter.is_some()
        || header_line.is_some()
        || *no_header
        || quotes.is_some()
    {
        return Ok(true);
    }
    let samples = Sample::of_each(lines, &wanted.reading);
    let is_even = |one: Candidate| one.place == 0 && one.sample.even_width(0.75) == Some(one.row().cells.len());
    let is_header = |one: Candidate| one.row().filled() > 1 && (one.signs > 1 || is_even(one));
    if samples.iter().any(|sample| sample.candidates(wanted).any(is_header)) {
        return Ok(true);
    }
    for Sample { dialect, rows, .. } in samples.iter().filter(|sample| sample.even_width(1.0).is_some()) {
        let delimiter = dialect.delimiter.unwrap_or_default();
        let is_prose = lines[0].text.contains(&format!("{delimiter} ")) || lines[0].text.ends_with(delimiter);
        ensure!(
            is_prose || rows.len() < lines.len().div_ceil(2).max(2),
            "each line has the same number of {delimiter:?}, so it may be a table; give --format csv or --format lines"
        );
    }
    Ok(false)
}
