//! CSV and TSV. A row whose cells may have shifted is never guessed at.

use anyhow::{Result, ensure};

use super::{
    Takes,
    columns::{Choice, Wanted},
    header::{self, Layout},
    lines::{GARBLED, Line, Lines},
    split::Split,
    table::{Record, Table},
};
use crate::row::Cell;

const IF_ORDINARY: &str = "if quotes are ordinary characters in this file, give --quotes false";

struct Reader {
    layout: Layout,
    choice: Choice,
    /// Files with tabs are written with quotes about as often as without.
    doubts_quotes: bool,
    takes_empty_cells: bool,
}

pub fn open(sample: &[Line], lines: Lines, wanted: &Wanted) -> Result<Table> {
    let layout = header::layout(sample, wanted)?;
    let choice = wanted.choose(&layout.columns)?;
    let (names, dialect) = (choice.names.clone(), layout.dialect);
    let (first, start) = (layout.header.as_ref().map_or(0, |header| header.line), layout.start);
    let doubts_quotes = dialect.delimiter == Some('\t') && wanted.reading.quotes.is_none();
    let reader = Reader { layout, choice, doubts_quotes, takes_empty_cells: wanted.takes == Takes::Anything };
    let below = lines.skip_while(move |line| line.as_ref().is_ok_and(|line| line.number < start));
    let records = dialect.split(below).map(move |row| reader.record(row?));
    Ok(Table { titled_header: (first > sample[0].number).then_some(first), ..Table::new(names, records) })
}

impl Reader {
    fn record(&self, row: Split) -> Result<Option<Record>> {
        let columns = &self.layout.columns;
        // In a table of one column, "" is how a writer tells an empty cell from a blank line.
        if row.is_blank() && !(row.has_quoted_cell && columns.len() == 1) {
            return Ok(None);
        }
        self.refuse_if_rows_are_uncertain(&row)?;
        if let Some(flaw) = self.flaw(&row) {
            let mut record = Record::flawed(row.line, flaw);
            // Only the first cell cannot have shifted.
            if self.choice.names.id.is_some() && self.choice.carried[0] == 0 && !row.is_garbled {
                record.cells.carried.push(row.cells.first().map(|id| Cell::text(id)));
            }
            return Ok(Some(record));
        }
        let mut cells = self.choice.pick(columns, |place| Some(Cell::text(&row.cells[place])));
        for (cell, &place) in cells.inputs.iter_mut().zip(&self.choice.inputs) {
            cell.take_if(|_| row.cells[place].is_empty() && !self.takes_empty_cells);
        }
        Ok(Some(Record { line: row.line, cells, flaw: None }))
    }

    fn refuse_if_rows_are_uncertain(&self, row: &Split) -> Result<()> {
        let Split { line, last_line, .. } = row;
        ensure!(
            !row.has_stray_quote || line == last_line,
            "a quote on line {line} is not properly closed by line {last_line}, so the rows cannot be told apart; \
             mend it, or {IF_ORDINARY}"
        );
        ensure!(
            !(row.has_stray_quote && self.doubts_quotes),
            "line {line} has a stray quote; {IF_ORDINARY}, and if they enclose cells, --quotes true"
        );
        ensure!(
            !(self.doubts_quotes && row.delimiters_a_line == Some(self.layout.columns.len() - 1)),
            "lines {line} to {last_line} may be one row with a quoted line break, or a row each; {IF_ORDINARY}, \
             and if they enclose cells, --quotes true"
        );
        Ok(())
    }

    fn flaw(&self, row: &Split) -> Option<String> {
        let Layout { header, columns, most_cells, .. } = &self.layout;
        let (cells, expected) = (row.cells.len(), columns.len());
        if row.is_garbled {
            Some(GARBLED.into())
        } else if row.has_stray_quote {
            Some(format!("a cell begins with a quote and does not end with one; {IF_ORDINARY}"))
        } else if cells < expected {
            Some(format!("it has {cells} of the table's {expected} cells"))
        } else if cells > *most_cells || row.width() > expected {
            Some(format!("it has {cells} cells, and the table {expected}; a cell with a delimiter in it needs quotes"))
        } else {
            let is_header = expected > 1 && header.as_ref().is_some_and(|header| header.cells == row.cells);
            is_header.then(|| "it repeats the header".into())
        }
    }
}
