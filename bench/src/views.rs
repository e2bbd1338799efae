//! The tables and plots of each benchmark.

use std::time::Duration;

use bytesize::ByteSize;

use crate::{
    LoadRow, Report, SweepRow,
    plot::{Line, Plot, Point},
    report::Table,
};

fn number(value: impl Into<Option<f64>>, decimals: usize) -> Option<String> {
    value.into().map(|value| format!("{value:.decimals$}"))
}

impl SweepRow {
    fn cells(&self) -> [(&'static str, Option<String>); 9] {
        let bytes = |bytes: Option<u64>| bytes.map(|bytes| ByteSize(bytes).to_string());
        let spread = (self.most_items_per_s - self.least_items_per_s) / self.items_per_s;
        [
            ("batch size", Some(self.batch_size.to_string())),
            ("items/s", number(self.items_per_s, 1)),
            ("spread", Some(format!("{:.0}%", 100.0 * spread))),
            ("tokens/s", number(self.tokens_per_s, 0)),
            ("ms/batch", number(self.latency_ms, 2)),
            ("p99", number(self.p99_latency_ms, 2)),
            ("peak RSS", bytes(self.peak_rss_bytes)),
            ("GPU memory", bytes(self.gpu_memory_bytes)),
            ("", self.chosen.then(|| "*".into())),
        ]
    }

    fn processor(&self) -> String {
        self.path.iter().fold(self.device.clone(), |device, path| format!("{device}, {path}"))
    }
}

impl Report<SweepRow> {
    /// Each sweep has at least one row.
    pub fn of_sweeps(sweeps: Vec<Vec<SweepRow>>, advice: &str) -> Self {
        let title = |row: &SweepRow| format!("{} on {}", row.model, row.processor());
        let table = |rows: &Vec<SweepRow>| Table::new(title(&rows[0]), rows.iter().map(SweepRow::cells).collect());
        let mut plots = Vec::new();
        for of_model in sweeps.chunk_by(|a, b| a[0].model == b[0].model) {
            let plot = |y, is_steep, values: fn(&SweepRow) -> (f64, [f64; 2])| {
                let point = |row: &SweepRow| Point { x: row.batch_size as f64, y: values(row).0, range: values(row).1 };
                let line =
                    |rows: &Vec<SweepRow>| Line { name: rows[0].processor(), points: rows.iter().map(point).collect() };
                Plot {
                    title: of_model[0][0].model.clone(),
                    x: "batch size",
                    y,
                    is_steep,
                    lines: of_model.iter().map(line).collect(),
                }
            };
            plots.push(plot("items a second", false, |row| {
                (row.items_per_s, [row.least_items_per_s, row.most_items_per_s])
            }));
            plots.push(plot("ms a batch, median to p99", true, |row| {
                (row.latency_ms, [row.latency_ms, row.p99_latency_ms])
            }));
        }
        let note = if sweeps.iter().flatten().any(|row| row.chosen) {
            "# * is nearest to the size that batchd would start with by itself.\n"
        } else {
            ""
        };
        Self {
            tables: sweeps.iter().map(table).collect(),
            plots,
            rows: sweeps.concat(),
            conclusion: format!("{note}{advice}"),
        }
    }
}

impl LoadRow {
    fn cells(&self) -> [(&'static str, Option<String>); 11] {
        [
            ("concurrency", self.concurrency.map(|callers| callers.to_string())),
            ("offered/s", number(self.offered_per_s, 1)),
            ("requests/s", number(self.requests_per_s, 1)),
            ("items/s", number(self.items_per_s, 1)),
            ("tokens/s", number(self.tokens_per_s, 0)),
            ("p50 ms", number(self.p50_ms, 2)),
            ("p90", number(self.p90_ms, 2)),
            ("p99", number(self.p99_ms, 2)),
            ("max", number(self.max_ms, 2)),
            ("errors", Some(self.errors.to_string())),
            ("", (self.kept_up == Some(false)).then(|| "falls behind".into())),
        ]
    }
}

impl Report<LoadRow> {
    /// There is at least one row, and all have one kind of pace.
    pub fn of_load(title: String, rows: Vec<LoadRow>, p99: Option<Duration>) -> Self {
        let x = if rows[0].concurrency.is_some() { "concurrency" } else { "requests offered a second" };
        let line = |name: &str, value: fn(&LoadRow) -> Option<f64>| {
            let point = |row: &LoadRow| {
                let (x, y) = (row.offered_per_s.or(row.concurrency.map(|callers| callers as f64))?, value(row)?);
                Some(Point { x, y, range: [y; 2] })
            };
            Line { name: name.into(), points: rows.iter().filter_map(point).collect() }
        };
        let plot = |y, is_steep, lines| Plot { title: title.clone(), x, y, is_steep, lines };
        let plots = vec![
            plot("items a second", false, vec![line("answered", |row| Some(row.items_per_s))]),
            plot("ms a request", true, vec![line("p50", |row| row.p50_ms), line("p99", |row| row.p99_ms)]),
        ];
        let error =
            rows.iter().find_map(|row| row.first_error.as_ref()).map(|error| format!("The first error: {error}\n"));
        let verdict =
            p99.map(|p99| match rows.iter().rev().find(|row| row.meets(p99)).and_then(|row| row.offered_per_s) {
                Some(rate) => {
                    format!("The highest rate that it keeps up with at a p99 within {p99:?} and no errors is {rate:.1} requests a second.")
                }
                None => format!("It kept up with no rate that was tried at a p99 within {p99:?} and no errors."),
            });
        let tables = vec![Table::new(title, rows.iter().map(LoadRow::cells).collect())];
        Self { tables, plots, conclusion: error.into_iter().chain(verdict).collect(), rows }
    }
}
