// Tables and charts, with no knowledge of what they show.

'use strict';

const SVG = 'http://www.w3.org/2000/svg';

function add(parent, tag, attributes = {}, text = '') {
  const isDrawn = tag === 'svg' || parent.namespaceURI === SVG;
  const element = isDrawn ? document.createElementNS(SVG, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes))
    element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function byteUnit(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return {size : 1024 ** power, name : [ 'B', 'KiB', 'MiB', 'GiB', 'TiB' ][power]};
}

function timeUnit(seconds) {
  return seconds < 10 ? {size : 1e-3, name : 'ms'} : {size : 1, name : 's'};
}

function describe(amount, unit) {
  const number = amount / unit.size;
  return `${
      number.toFixed(unit.name === 'B' || number >= 1000 ? 0
                     : number >= 10                      ? 1
                                                         : 2)} ${unit.name}`;
}

const describeBytes = (bytes) => describe(bytes, byteUnit(bytes));
const describeTime = (seconds) => describe(seconds, timeUnit(seconds));

// A column is a heading and a class. A cell is a text, or one with a colour.
function addTable(parent, columns, rows) {
  const table = add(parent, 'table');
  const head = add(table, 'tr');
  for (const [heading, kind] of columns)
    add(head, 'th', {class : kind}, heading);
  for (const row of rows) {
    const line = add(table, 'tr');
    row.forEach((cell, index) => {
      const element = add(line, 'td', {class : columns[index][1]});
      if (cell.colour)
        add(element, 'span', {class : 'swatch', style : `background: ${cell.colour}`});
      element.append(cell.text ?? cell);
    });
  }
}

// An axis has `from`, `to` and a function that gives its unit.
function ticksOf({from, to, unitOf}) {
  const unit = unitOf(to);
  const rough = (to - from) / unit.size / 6;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * [ 1, 2, 5, 10 ].find((factor) => factor * decade >= rough);
  const ticks = [];
  for (let count = Math.ceil(from / unit.size / step); count * step * unit.size <= to; ++count)
    ticks.push([ count * step * unit.size, `${+ (count * step).toPrecision(6)} ${unit.name}` ]);
  return ticks;
}

function addChart(parent, title, across, up) {
  const [left, right, top, bottom] = [ 66, 540, 10, 226 ];
  const svg = add(parent, 'svg', {viewBox : '0 0 564 248', role : 'img', 'aria-label' : title});
  const scale = (axis, start, end) => (value) =>
      +(start + (end - start) * (value - axis.from) / (axis.to - axis.from || 1)).toFixed(2);
  const [x, y] = [ scale(across, left, right), scale(up, bottom, top) ];
  for (const [value, text] of ticksOf(up)) {
    add(svg, 'line', {class : 'grid', x1 : left, x2 : right, y1 : y(value), y2 : y(value)});
    add(svg, 'text', {x : left - 6, y : y(value) + 4, 'text-anchor' : 'end'}, text);
  }
  for (const [value, text] of ticksOf(across))
    add(svg, 'text', {x : x(value), y : bottom + 16, 'text-anchor' : 'middle'}, text);
  const points = (pairs) => pairs.map(([ first, second ]) => `${x(first)},${y(second)}`).join(' ');
  return {svg, x, y, points};
}
