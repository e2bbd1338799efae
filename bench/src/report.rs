//! A benchmark's results, in each form that they are written in.

use std::{fs, path::PathBuf, str::FromStr};

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, presets};
use maud::{DOCTYPE, Html, html};
use serde::Serialize;

use crate::plot::Plot;

const STYLE: &str = "body { font: 15px/1.5 system-ui, sans-serif; max-width: 760px; margin: 2em auto; padding: 0 1em }\
    svg { width: 100%; height: auto } table { border-collapse: collapse; width: 100% } h2 { font-size: 1.1em }\
    th, td { text-align: right; padding: 3px 8px; border-bottom: 1px solid #ddd; font-variant-numeric: tabular-nums }\
    pre { background: #f4f4f4; padding: 1em; overflow-x: auto }";

pub struct Report<Row> {
    pub(crate) rows: Vec<Row>,
    pub(crate) tables: Vec<Table>,
    /// The first is of throughput.
    pub(crate) plots: Vec<Plot>,
    pub(crate) conclusion: String,
}

pub(crate) struct Table {
    pub title: String,
    pub header: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// Each row is its cells, under their columns' names. A column with nothing in it is left out.
    pub fn new<const N: usize>(title: String, cells: Vec<[(&'static str, Option<String>); N]>) -> Self {
        let used: Vec<_> = (0..N).filter(|&column| cells.iter().any(|row| row[column].1.is_some())).collect();
        let shown = |row: &[(_, Option<String>); N]| {
            used.iter().map(|&column| row[column].1.clone().unwrap_or_default()).collect()
        };
        Self {
            title,
            header: used.iter().map(|&column| cells[0][column].0).collect(),
            rows: cells.iter().map(shown).collect(),
        }
    }

    fn text(&self) -> String {
        let mut table = comfy_table::Table::new();
        table.load_style(presets::NOTHING).set_header(&self.header).add_rows(&self.rows);
        table.column_iter_mut().for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        format!("{}\n\n{}\n\n", self.title, table.trim_fmt())
    }
}

/// A file whose extension names a form of report.
#[derive(Clone)]
pub struct ReportFile(PathBuf, Form);

#[derive(Clone, Copy)]
enum Form {
    Json,
    Csv,
    Html,
    Svg,
}

impl FromStr for ReportFile {
    type Err = String;

    /// It also refuses a folder that does not exist, which would otherwise show only after the benchmark.
    fn from_str(name: &str) -> Result<Self, String> {
        let path = PathBuf::from(name);
        let form = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("json") => Form::Json,
            Some("csv") => Form::Csv,
            Some("html" | "htm") => Form::Html,
            Some("svg") => Form::Svg,
            _ => return Err("its name must end in .json, .csv, .html or .svg".into()),
        };
        match path.parent().filter(|folder| !folder.as_os_str().is_empty() && !folder.is_dir()) {
            Some(folder) => Err(format!("there is no folder {}", folder.display())),
            None => Ok(Self(path, form)),
        }
    }
}

impl<Row: Serialize> Report<Row> {
    pub fn text(&self) -> String {
        self.tables.iter().map(Table::text).chain([self.conclusion.clone()]).collect()
    }

    pub fn json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(&self.rows)?)
    }

    pub fn write(&self, ReportFile(path, form): &ReportFile) -> Result<()> {
        let content = match form {
            Form::Json => self.json()?.into_bytes(),
            Form::Csv => self.csv()?,
            Form::Html => self.html()?.into_bytes(),
            Form::Svg => self.plots[0].svg()?.into_bytes(),
        };
        fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))
    }

    fn csv(&self) -> Result<Vec<u8>> {
        let (mut plain, mut safe) = (csv::Writer::from_writer(Vec::new()), csv::Writer::from_writer(Vec::new()));
        self.rows.iter().try_for_each(|row| plain.serialize(row))?;
        // A spreadsheet would run such a name as a formula. No number here is negative.
        let as_text =
            |cell: &str| format!("{}{cell}", if cell.starts_with(['=', '+', '-', '@', '\t', '\r']) { "'" } else { "" });
        for record in csv::ReaderBuilder::new().has_headers(false).from_reader(&plain.into_inner()?[..]).records() {
            safe.write_record(record?.iter().map(as_text))?;
        }
        Ok(safe.into_inner()?)
    }

    fn html(&self) -> Result<String> {
        let plots: Vec<_> = self.plots.iter().map(Plot::svg).collect::<Result<_>>()?;
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width";
                title { "batchd bench" }
                style { (Html::from_already_escaped_const(STYLE)) }
                h1 { "batchd bench" }
                @for plot in plots { (Html::from_already_escaped(plot)) }
                @for Table { title, header, rows } in &self.tables {
                    h2 { (title) }
                    table {
                        tr { @for name in header { th { (name) } } }
                        @for row in rows { tr { @for cell in row { td { (cell) } } } }
                    }
                }
                @if !self.conclusion.is_empty() { pre { (self.conclusion) } }
            }
        };
        Ok(page.into_string())
    }
}
