//! Figures and users' text as the cells of a table.

use std::time::Duration;

use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};

use crate::client::printable;

pub const ABSENT: &str = "-";
const LONGEST_TEXT: usize = 80;

/// The first `text_columns` are aligned left, and the figures right.
pub fn table(
    header: &[&str],
    text_columns: usize,
    rows: impl Iterator<Item = impl IntoIterator<Item = String>>,
) -> Option<String> {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows.map(|row| row.into_iter().map(|cell| printable(&cell))));
    for (place, column) in table.column_iter_mut().enumerate() {
        let alignment = if place < text_columns { CellAlignment::Left } else { CellAlignment::Right };
        column.set_padding((0, 2)).set_cell_alignment(alignment);
    }
    (!table.is_empty()).then(|| table.trim_fmt())
}

pub fn clipped(text: &str) -> String {
    console::truncate_str(&printable(text), LONGEST_TEXT, "…").into_owned()
}

pub fn or_absent(value: Option<impl ToString>) -> String {
    value.map_or(ABSENT.into(), |value| value.to_string())
}

pub fn list(names: impl IntoIterator<Item = impl ToString>) -> String {
    or_absent(names.into_iter().map(|name| name.to_string()).reduce(|list, name| format!("{list}, {name}")))
}

pub fn figure(number: f64) -> String {
    format!("{number:.*}", usize::from(number < 100.0))
}

pub fn bytes(count: Option<u64>) -> String {
    or_absent(count.map(ByteSize))
}

pub fn percent(share: Option<f64>) -> String {
    or_absent(share.map(|share| format!("{share:.0}%")))
}

pub fn time(seconds: Option<f64>) -> String {
    or_absent(seconds.map(|seconds| match seconds {
        0.0 => "0s".into(),
        ..1.0 => format!("{:.1}ms", seconds * 1e3),
        ..60.0 => format!("{seconds:.1}s"),
        _ => age(seconds as u64),
    }))
}

pub fn age(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}
