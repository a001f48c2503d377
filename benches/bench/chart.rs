//! A bar chart as SVG. It brings its own background, so that it reads on a dark page too.

use std::fmt::Write;

use crate::report::number;

const WIDTH: usize = 760;
const LABELS_WIDTH: usize = 320;
const LONGEST_BAR: f64 = 350.0;
const ROW_HEIGHT: usize = 22;
const GROUP_GAP: usize = 12;

pub struct Bar {
    pub label: String,
    pub rate: f64,
    pub is_tallybox: bool,
}

/// All groups share one scale.
pub fn draw(groups: &[Vec<Bar>]) -> String {
    let rates = groups.iter().flatten().map(|bar| bar.rate);
    let scale = LONGEST_BAR / rates.fold(1.0, f64::max);
    let mut shapes = String::new();
    let mut y = 44;
    for group in groups {
        for bar in group {
            let length = (bar.rate * scale) as usize;
            let color = if bar.is_tallybox {
                "#0969da"
            } else {
                "#afb8c1"
            };
            let label = bar.label.replace('&', "&amp;").replace('<', "&lt;");
            let (baseline, rate) = (y + 13, number(bar.rate));
            let (label_x, rate_x) = (LABELS_WIDTH - 8, LABELS_WIDTH + length + 6);
            let _ = writeln!(
                shapes,
                r#"<text x="{label_x}" y="{baseline}" text-anchor="end">{label}</text>
<rect x="{LABELS_WIDTH}" y="{y}" width="{length}" height="17" rx="2" fill="{color}"/>
<text x="{rate_x}" y="{baseline}">{rate}</text>"#
            );
            y += ROW_HEIGHT;
        }
        y += GROUP_GAP;
    }
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="100%" height="100%" rx="6" fill="#fff"/>
<text x="{LABELS_WIDTH}" y="28" font-weight="bold">Unary calls a second</text>
{shapes}</svg>
"##
    )
}
