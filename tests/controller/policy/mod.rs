mod tightening;
