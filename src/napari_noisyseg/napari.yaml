name: napari-noisyseg
display_name: NoisySeg
categories: [Segmentation, Annotation, Measurement]
contributions:
  commands:
    - id: napari-noisyseg.panel
      title: Measure fibrosis
      python_name: napari_noisyseg.gui.panel:Panel
    - id: napari-noisyseg.read
      title: Open a slide
      python_name: napari_noisyseg.gui.reader:get_reader
    - id: napari-noisyseg.write_mask
      title: Save a mask
      python_name: napari_noisyseg.gui.writer:write_labels
    - id: napari-noisyseg.write_shapes
      title: Save outlines
      python_name: napari_noisyseg.gui.writer:write_outlines
    - id: napari-noisyseg.sample
      title: Generate trichrome muscle
      python_name: napari_noisyseg.gui.reader:create_sample_layers
  widgets:
    - command: napari-noisyseg.panel
      display_name: Measure fibrosis
  readers:
    - command: napari-noisyseg.read
      accepts_directories: true
      filename_patterns:
        ["*.svs", "*.avs", "*.ome", "*.btf", "*.qptiff", "*.lif", "*.nd2", "*.ndpi", "*.mrxs", "*.scn", "*.bif", "*.dcm", "*.czi", "*.zarr", "*.tif", "*.tiff", "*.png", "*.jpg", "*.jpeg", "*.bmp"]
  writers:
    - command: napari-noisyseg.write_mask
      display_name: NoisySeg mask or table
      layer_types: [labels]
      filename_extensions: [.png, .ome.tif, .ome.zarr, .geojson, .csv]
    - command: napari-noisyseg.write_shapes
      display_name: NoisySeg outlines for QuPath
      layer_types: [shapes]
      filename_extensions: [.geojson]
  sample_data:
    - command: napari-noisyseg.sample
      key: muscle
      display_name: Trichrome muscle (generated)
  menus:
    napari/layers/segment:
      - command: napari-noisyseg.panel
    napari/layers/measure:
      - command: napari-noisyseg.panel
