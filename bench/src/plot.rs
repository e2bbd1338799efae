//! Lines against a quantity that doubles, as SVG.

use anyhow::Result;
use plotters::prelude::*;

const SIZE: (u32, u32) = (720, 380);
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(90, 90, 90),
];

pub struct Plot {
    pub title: String,
    pub x: &'static str,
    pub y: &'static str,
    /// Whether the heights span several powers of ten.
    pub is_steep: bool,
    pub lines: Vec<Line>,
}

pub struct Line {
    pub name: String,
    pub points: Vec<Point>,
}

pub struct Point {
    pub x: f64,
    pub y: f64,
    pub range: [f64; 2],
}

fn short(number: f64) -> String {
    format!("{number:.2}").trim_end_matches('0').trim_end_matches('.').to_owned()
}

impl Plot {
    pub fn svg(&self) -> Result<String> {
        let points = || self.lines.iter().flat_map(|line| &line.points);
        let height = |y: f64| if self.is_steep { y.max(1e-3).log10() } else { y };
        let span = |values: Vec<f64>| {
            values.iter().fold((f64::MAX, f64::MIN), |(low, high), &value| (low.min(value), high.max(value)))
        };
        let (left, right) =
            span(points().map(|point| point.x.log2()).chain(points().next().is_none().then_some(0.0)).collect());
        let (bottom, top) = span(points().flat_map(|point| point.range).map(height).chain([0.0]).collect());
        let top = if self.is_steep { top.floor() + 1.0 } else { (1.08 * top).max(1e-3) };

        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
            area.fill(&WHITE)?;
            let mut chart = ChartBuilder::on(&area)
                .caption(&self.title, ("sans-serif", 20))
                .margin(16)
                .x_label_area_size(44)
                .y_label_area_size(76)
                .build_cartesian_2d(left.floor() - 0.2..right.ceil() + 0.2, bottom.floor()..top)?;
            chart
                .configure_mesh()
                .x_desc(self.x)
                .y_desc(self.y)
                .x_labels((right.ceil() - left.floor()) as usize + 2)
                .y_labels(if self.is_steep { (top - bottom.floor()) as usize + 1 } else { 8 })
                .x_label_formatter(&|x| short(x.exp2()))
                .y_label_formatter(&|&y| short(if self.is_steep { 10f64.powf(y) } else { y }))
                .label_style(("sans-serif", 15))
                .max_light_lines(0)
                .bold_line_style(BLACK.mix(0.08))
                .draw()?;
            for (line, &colour) in self.lines.iter().zip(COLOURS.iter().cycle()) {
                let ranges = line.points.iter().map(|point| point.range.map(|y| (point.x.log2(), height(y))));
                chart.draw_series(ranges.map(|range| PathElement::new(range, colour.mix(0.35).stroke_width(4))))?;
                let places = line.points.iter().map(|point| (point.x.log2(), height(point.y)));
                chart
                    .draw_series(LineSeries::new(places, colour.filled().stroke_width(2)).point_size(3))?
                    .label(&line.name)
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
            }
            let mut legend = chart.configure_series_labels();
            legend
                .position(SeriesLabelPosition::LowerRight)
                .label_font(("sans-serif", 15))
                .background_style(WHITE.mix(0.8))
                .draw()?;
            area.present()?;
        }
        Ok(svg)
    }
}
